# HuBERT x-large, 964 M parameters.
model:
  encoder:
    width: 1280
    layers: 48
    heads: 16
    ffn_width: 5120
    norm_first: true
    conv_norm: layer
    standardize_audio: true
    frontend_grad_scale: 1
    input_dropout: 0
    dropout: 0
    attention_dropout: 0
    layer_drop: 0
  objective: {embedding_width: 1024}
  learning_rate: 3.0e-3
  clip_norm: 1
data: {batch_seconds: 5760, pack_seconds: 22.5}
trainer: {max_steps: 400000}
