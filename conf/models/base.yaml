# HuBERT base, 95 M parameters. These are also the defaults of `hubert fit`.
model:
  encoder: {width: 768, layers: 12, heads: 12, ffn_width: 3072}
  objective: {embedding_width: 256}
  learning_rate: 5.0e-4
  clip_norm: 10
data: {batch_seconds: 2800, pack_seconds: 87.5}
trainer: {max_steps: 400000}
