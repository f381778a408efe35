"""Running a formula over tensors as torch would: what ops and regions have in common."""
