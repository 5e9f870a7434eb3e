"""The seam that every host uses: a `Run` of steps, the `Pass`es that it makes, and its `Schedule`."""
