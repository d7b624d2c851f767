"""`--unpad`: fused nodes skip the tokens that the attention mask hides.

Tensors keep their shapes. `flow` proves that no real token's result depends on a skipped row,
`kept` records the nodes that choose those rows at run time, and `rewrite` edits the model.
"""
