"""An ensemble's state, and the passes over data that make it or use it: fit, calibrate and predict."""
