"""What every operator's kernels share: variants, their selection, and tuning records."""
