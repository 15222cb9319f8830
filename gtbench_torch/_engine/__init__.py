"""From checked input to counters: what the metrics share, with no TorchMetrics in it."""
