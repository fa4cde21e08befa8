"""From events to model inputs: the encoder, attributes, examples, sampling and rendered directories."""
