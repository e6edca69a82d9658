"""Hugging Face folders, drafter files and training runs, in and out."""
