"""From finished runs to comparisons, records and plots."""
