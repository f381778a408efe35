"""Formulas: the expression tree that a variant's source is read into."""
