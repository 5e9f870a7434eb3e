"""The two ways to choose blocks for one sample and attend to them."""
