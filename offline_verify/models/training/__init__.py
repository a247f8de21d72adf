"""Training and tuning. The only part of lapproof that needs torch."""
