# HuBERT large, 317 M parameters.
model:
  encoder:
    width: 1024
    layers: 24
    heads: 16
    ffn_width: 4096
    norm_first: true
    conv_norm: layer
    standardize_audio: true
    frontend_grad_scale: 1
    input_dropout: 0
    dropout: 0
    attention_dropout: 0
    layer_drop: 0
  objective: {embedding_width: 768}
  learning_rate: 1.5e-3
  clip_norm: 1
data: {batch_seconds: 7200, pack_seconds: 56.25}
trainer: {max_steps: 400000}
