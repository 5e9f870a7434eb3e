"""How `SparseAttnProcessor` gets inside a diffusers model. A module imports only from those above it.

geometry    where the video lies in a sequence, from the transformer's arguments
padding     which attention masks are plain padding
samples     which batch rows are guidance branches of one sample, and their token orders
run         the step clock, and the state that lives as long as one generation
progress    the pipeline's progress bar as the source of steps
forward     what the layers share during one pass through the transformer
ulysses     the whole sequence under diffusers' context parallelism
layer       dense or sparse, for one attention call
compiled    the operator that torch.compile sees
routing     the model's own processor, with its attention call sent to the layer
attachment  one transformer's layers and hooks, and their removal
"""
