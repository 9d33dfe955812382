MODE, DYNAMIC, CALLS = "backward", False, [(3, 3), (3, 3)]
SEED = 308751


def arguments(draw, n):
    a = draw(n, 4)
    b, c = draw(4), draw(n, 4, dtype=torch.uint8)
    return a, b, c, draw.indices(), *draw.statistics()


def program(a, b, c, at, mean, variance, k):
    n, device, out = a.shape[0], a.device, []
    v0 = torch.batch_norm_update_stats(b.detach().reshape(-1, 4), mean, variance, 0.5)[0]
    v1 = c.sum(0, dtype=torch.int32)
    v2 = a.sub_(v0)
    v3 = torch.native_batch_norm(b.reshape(-1, 4), None, None, mean, variance, True, 0.5, 0.1)[0]
    v4 = v1.int().view(torch.uint8)
    v3[0] = 0.5
    v6 = v0[n - 2]
    out.append(v2)
    out.append(v6)
    return out


# torch's own tracer refuses it
# TorchRuntimeError: RuntimeError when making fake tensor call
#   Explanation: Dynamo failed to run FX node with fake tensors: call_function <built-in method native_batch_norm of type object at 0x7fb4362cea40>(*(FakeTensor(..., size=(1, 4)), None, None, FakeTensor(..., size=(4,)), FakeTensor(..., size=(4,)), True, 0.5, 0.1), **{}): got ZeroDivisionError('float division by zero')
#   Hint: Your code may result in an error when running in eager. Please double check that your code doesn't contain a similar error when actually running eager/uncompiled. You can do this by removing the `torch.compile` ca
# torch's own tracer refuses it
# TorchRuntimeError: RuntimeError when making fake tensor call
#   Explanation: Dynamo failed to run FX node with fake tensors: call_function <built-in method native_batch_norm of type object at 0x7f0c42ecea40>(*(FakeTensor(..., size=(1, 4)), None, None, FakeTensor(..., size=(4,)), FakeTensor(..., size=(4,)), True, 0.5, 0.1), **{}): got ZeroDivisionError('float division by zero')
#   Hint: Your code may result in an error when running in eager. Please double check that your code doesn't contain a similar error when actually running eager/uncompiled. You can do this by removing the `torch.compile` ca
