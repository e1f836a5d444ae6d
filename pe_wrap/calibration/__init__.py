"""From a sample of held-out rows to a `Calibration`, and from that to predictions. Tensors only."""
