"""Ops: a reference, and equivalent Triton variants to choose between."""

from autoselect.op.callable import Op

__all__ = ["Op"]
