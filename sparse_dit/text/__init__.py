"""Reading what people write, and writing files safely. Imports no torch."""
