"""What every package uses: settings, errors, dtypes, keys and tolerances."""
