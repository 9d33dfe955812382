import math

import torch
import torch.nn.functional as F


def test_inference_skips_the_tiles_that_a_mask_hides(device):
    def attend(q, k, v, documents):
        return F.scaled_dot_product_attention(
            q, k, v, documents[:, None, :, None] == documents[:, None, None, :]
        )

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    q, k, v = torch.randn(3, 2, 2, 1000, 16, device=device, dtype=dtype)
    documents = torch.arange(1000, device=device) // torch.tensor([[300], [700]], device=device)
    expected = attend(q.double(), k.double(), v.double(), documents)[:, :, :256]
    v[:, :, -1] = math.nan  # A weight of zero would not hide it.
    found = torch.compile(attend, backend="zellige")(q, k, v, documents)[:, :, :256]
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-2 if device == "cuda" else 1e-5)
