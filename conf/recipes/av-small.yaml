# Audio-visual rounds on an hour of video and a CPU, then one recogniser for lips, audio or both.
size: av-small
data: {both_probability: 0.4, audio_probability: 0.2}
rounds:
  round1:
    targets: {features: mfcc, standardize: true, clusters: 100, sample: 0.5}
  round2:
    targets: {features: round1, layer: 3, standardize: true, clusters: 100, sample: 0.5}
    model: {init_from: round1}
    data: {masking: inputs, video_mask_probability: 0.15, video_mask_span: 3}
scored:
  final: {features: round2, layer: 3, standardize: true, clusters: 100, sample: 0.5}
finetune:
  preset: lips-small
  data:
    both_probability: 0.35
    audio_probability: 0.25
    noise: {probability: 0.5, sounds: 4, snr_db: 2, snr_spread_db: 7}
  trainer: {max_steps: 1400}
