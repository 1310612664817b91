import sys

import torch

torch.ops.load_library(f"{sys.prefix}/lib/libsaxpy.so")
for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
    x, y = torch.randn(2, 1000, device=device)
    torch.testing.assert_close(torch.ops.example.saxpy(3.0, x, y), 3 * x + y)
    print(f"saxpy is right on {device}")
