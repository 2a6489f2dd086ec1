"""Whole models: finding layers, calibrating, planning, compressing and reporting."""
