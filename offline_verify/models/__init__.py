"""Making models: training, importing and calibrating."""
