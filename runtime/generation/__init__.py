"""Writes text, a token a step, for every model that does. Its stages are:

encode(image or video) -> pictures               once for each photo or clip
prefill(tokens, pictures, prefix) -> context     a segment of a prompt, after the cached segments before it
step(state, generated_kv, context) -> ...        one token of beam search, and the next token's `logprobs`
"""
