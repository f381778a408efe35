"""Hugging Face models, each decorated with one line, against eager torch and Inductor.

Needs `pip install transformers`, and downloads six small models.
"""
