"""Times apex beside torch, torch.compile and the memory floor. See docs/using/speed.md."""
