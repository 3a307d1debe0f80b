"""Conformal prediction sets, referral, site adaptation and the calibrated model."""
