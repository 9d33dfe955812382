"""The modules of TVM, in the spellings of versions 0.19 and 0.27. `compat.aliases` says how this is read."""

__version__ = "0.19.0"

DONE_BY_THE_BUILD = (
    "AnnotateTIROpPattern AttachGlobalSymbol CallTIRRewrite ComputePrimValue FuseOps FuseTIR "
    "FuseTransposeMatmul KillAfterLastUse LambdaLift LowerAllocTensor LowerRuntimeBuiltin "
    "RemovePurityChecking RewriteCUDAGraph RewriteDataflowReshape StaticPlanBlockMemory VMShapeLower"
)
_GRAPHS, _PASSES, _RUNTIME = (f"{__name__}.{name}" for name in ("graphs", "passes", "runtime"))
_ERROR = {"zellige.errors": "TVMError=ZelligeError"}

MODULES: dict[str, dict[str, str]] = {
    "tvm": {
        **_ERROR,
        __name__: "__version__",
        f"{__name__}.building": "compile=build",
        "zellige.compat.tilelang.tirx": "DataType",
        "zellige.graph": "IRModule register_func register_global_func=register_func",
        _RUNTIME: "cpu cuda device",
    },
    "tvm.dlight": {_PASSES: "ApplyDefaultSchedule DefaultGPUSchedule cpu=schedules gpu=schedules"},
    "tvm.error": {**_ERROR, "zellige.graph": "DiagnosticError=GraphError"},
    "tvm.ir": {
        "": "transform",
        "zellige.graph.equality": "assert_structural_equal structural_equal structural_hash",
        "zellige.graph.module": "IRModule",
        "zellige.graph.nodes": "Call Expr GlobalVar Op Var",
        "zellige.graph.types": "PrimType=PrimStructInfo TupleType=TupleStructInfo",
        _GRAPHS: "PrimExpr",
    },
    "tvm.ir.transform": {
        "builtins": "PassInstrument=object",
        "zellige.graph.pipelines": "ApplyPassToFunction ModulePass Pass PassInfo Sequential module_pass",
        _PASSES: "PassContext PrintIR WellFormedInstrument pass_instrument",
    },
    "tvm.nd": {_RUNTIME: "NDArray array=tensor empty from_dlpack"},
    "tvm.relax": {
        "": "analysis backend dpl frontend op transform",
        f"{__name__}.building": "build",
        "zellige.graph": "BlockBuilder DataflowBlockRewrite PyExprMutator=Mutator PyExprVisitor=Visitor",
        "zellige.graph.nodes": "Binding BindingBlock Call Constant DataflowBlock DataflowVar DataTypeImm "
        "Expr ExternFunc Function GlobalVar If MatchCast PrimValue SeqExpr ShapeExpr StringImm Tuple "
        "TupleGetItem Var VarBinding const extern=ExternFunc",
        "zellige.graph.ops": "call_dps_packed call_pure_packed call_tir",
        "zellige.graph.pipelines": "get_pipeline register_pipeline",
        "zellige.graph.types": "StructInfo Type=StructInfo AnyType=ObjectStructInfo "
        + " ".join(
            f"{kind}StructInfo {kind}Type={kind}StructInfo"
            for kind in ("Func", "Object", "Prim", "Shape", "Tensor", "Tuple")
        ),
        _GRAPHS: "DynTensorType get_shape_of mutator=visitor visitor",
        _PASSES: "get_default_pipeline",
        _RUNTIME: "VirtualMachine",
    },
    "tvm.relax.analysis": {
        "zellige.graph.analysis": "*",
        "zellige.graph.walk": "used_vars=reads",
        _GRAPHS: "check_well_formed",
    },
    "tvm.relax.backend": {
        "zellige.graph": "get_pattern get_patterns_with_prefix register_patterns remove_patterns"
    },
    "tvm.relax.dpl": {
        "": "tvm",  # As in TVM, `import *` brings it in, and programs rely on that.
        "zellige.graph": "PatternMatchingRewriter rewrite_bindings rewrite_call",
        "zellige.graph.dpl": "*",
    },
    "tvm.relax.frontend": {"": "nn", _GRAPHS: "detach_params"},
    "tvm.relax.frontend.onnx": {"zellige.graph": "from_onnx"},
    "tvm.relax.frontend.torch": {f"{__name__}.from_torch": "from_exported_program from_fx"},
    "tvm.relax.transform": {
        "zellige.graph.pipelines": "FunctionPass ModulePass Pass dataflowblock_pass function_pass",
        "zellige.graph.rewrite.composites": "FusionPattern PatternCheckContext",
        "zellige.graph.transform": "*",
        _PASSES: f"{DONE_BY_THE_BUILD} LegalizeOps RunCodegen "
        "DecomposeOpsForInference DecomposeOpsForTraining",
    },
    "tvm.relax.vm": {_RUNTIME: "BenchmarkResult VirtualMachine"},
    "tvm.relay": {_GRAPHS: "nn=relay_nn"},
    "tvm.runtime": {
        "zellige.export": "load_module=load",
        "zellige.graph.arrays": "Device NDArray ShapeTuple Tensor=NDArray",
        _RUNTIME: "cpu cuda device empty from_dlpack tensor",
    },
    "tvm.script": {"zellige.graph.script": "from_source ir ir_module relax tir tirx=tir"},
    "tvm.target": {_RUNTIME: "Target=TargetName"},
    "tvm.testing": {
        f"{__name__}.testing": "CompareBeforeAfter assert_allclose assert_structural_equal main parameter",
        "zellige.compat.tilelang.marks": "requires_package",
    },
    "tvm.tir": {
        "zellige.compat.tilelang.tirx": "Cast Max Min Select call_extern const if_then_else reinterpret",
        "zellige.graph.dims": "SizeVar=Symbol Var=Symbol",
        "zellige.graph.nodes": "PrimFunc",
        "zellige.graph.script.tir": "FloatImm ceildiv floordiv floormod max min",
        _GRAPHS: "IntImm PrimExpr",
    },
    "tvm_ffi": {
        "builtins": "Array=tuple",
        "zellige.graph": "register_global_func=register_func",
        "zellige.graph.equality": "structural_equal structural_hash",
    },
}
