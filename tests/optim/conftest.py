from tests.embedding.lowering import shared_mlir_context  # noqa: F401
