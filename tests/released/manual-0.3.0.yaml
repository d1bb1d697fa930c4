# What the README and the manual of release 0.3.0 show. Users have copied it, so it is never edited to suit the code.

commands: # word for word
  - hubert run small --train audio/train --valid audio/valid --phones valid.ctm --out runs/small
  - hubert run base --train audio/train --valid audio/valid --out runs/base --slurm my-site.yaml
  - hubert finetune runs/base --train labelled.tsv --valid dev.tsv --out runs/asr
  - hubert transcribe runs/asr speech.wav
  - hubert prepare recordings/ corpus/
  - hubert info corpus/
  - hubert info corpus/ --verify
  - hubert prepare mouths/ corpus/
  - hubert prepare talks/ corpus/ --video
  - hubert run base --train data/train-960 --valid data/dev-other --out runs/base
  - hubert transcribe facebook/wav2vec2-base-960h speech.flac
  - hubert cluster corpus units.safetensors --features hubert_base_ls960.pt --layer 9 --clusters 500
  - hubert import facebook/wav2vec2-base-960h asr.ckpt
  - hubert test --ckpt_path asr.ckpt --data.test corpus
  - hubert import mine.pth mine.ckpt --heads 8 --norm-first no --standardize-audio no --dictionary dict.ltr.txt
  - hubert import mfcc_km100.bin mfcc.safetensors --features mfcc
  - hubert import hubert_base_ls960_L9_km500.bin l9.safetensors --features hubert_base_ls960.pt --layer 9
  - hubert export runs/asr exported
  - hubert export-labels corpus/train labels/train for-fairseq --split train
  - hubert export-labels corpus/valid labels/valid for-fairseq --split valid
  - hubert run kohonen-small --train audio/train --valid audio/valid --phones valid.ctm --out runs/kohonen
  - hubert units runs/kohonen/bottleneck-kohonen/units/codebook.safetensors speech.wav
  - hubert run kohonen --train swahili/train --valid swahili/dev --phones dev.ctm --out runs/swahili --autoencoder.train=[amharic,tamil,zulu] --autoencoder.valid=mixed-dev --autoencoder.sampling.temperature=2
  - hubert fit --task autoencoder --data.train [corpus/a,corpus/b] --data.valid corpus/valid --trainer.default_root_dir runs/ae
  - hubert cluster corpus/train codebook.safetensors --features runs/ae --lattice 10x10 --context 2
  - hubert label corpus/valid codebook.safetensors labels/valid
  - hubert evaluate labels/valid --phones valid.ctm
  - hubert run av-small --train train.tsv --valid valid.tsv --phones phones.ctm --out runs/av
  - hubert transcribe runs/av clip.mp4 --streams lips
  - hubert test --ckpt_path runs/av --data.test runs/av/corpus/valid --model.streams lips
  - hubert run base --train english/ swahili/ --valid dev/ --out runs/two --sampling.temperature=2
  - hubert finetune facebook/wav2vec2-base-960h --train train.tsv --valid test.tsv --out runs/asr --preset quick
  - hubert test --ckpt_path runs/asr --data.test runs/asr/corpus/valid
  - hubert run small-hour --train all-audio/ --valid dev.tsv --out runs/hour
  - hubert finetune runs/hour --train transcribed.tsv --valid dev.tsv --out runs/asr --preset small-minutes
  - hubert ngram runs/asr/corpus/train lm.arpa --order 3
  - hubert transcribe runs/asr speech.wav --lm lm.arpa --beam 100 --lm-weight 2 --word-score -1
  - hubert doctor --slurm my-site.yaml
  - hubert run base --train data/train --valid data/valid --out runs/base --slurm my-site.yaml --dry-run
  - hubert run base --train data/train --valid data/valid --out runs/base --slurm my-site.yaml
  - hubert status runs/base
  - hubert cancel runs/base
  - hubert fit --config my.yaml --trainer.devices 8 --trainer.num_nodes 4
  - hubert fit --config base --data.train corpus/train --data.train_labels labels/train --data.valid corpus/valid --data.valid_labels labels/valid --trainer.default_root_dir runs/first
  - hubert validate --ckpt_path runs/first --data.valid corpus/valid --data.valid_labels labels/valid
  - hubert predict --ckpt_path runs/first --data.test corpus/valid
  - hubert test --ckpt_path runs/asr --data.test corpus/valid --data.noise.in_evaluation true --data.noise.sounds 6
  - hubert dashboard --entity my-team
  - hubert cluster corpus/train codebook.safetensors --features facebook/hubert-base-ls960 --layer 6 --clusters 500
  - hubert units codebook.safetensors speech.wav --collapse
  - hubert features runs/small speech.wav --layer 2 3 --out features.npz
  - hubert sweep runs/small corpus/valid --phones valid.ctm --standardize

examples: # the files and options in its prose and tables, each added to a command
  - hubert run recipe.yaml --train audio/train --valid audio/valid --phones valid.ctm --out runs/own
  - hubert run kohonen.yaml --train audio/train --valid audio/valid --out runs/own --autoencoder.trainer.max_steps=90000
  - hubert run base --train english/ swahili/ --valid dev/ --out runs/two --trainer.max_steps=1000 --rounds.round2.targets.clusters=1000 --finetune.preset=1h --scored.final=null --sampling.weights=[3,1] --slurm my-site.yaml --site.nodes=2
  - hubert run kohonen --train audio/train --valid audio/valid --out runs/own --scored.kohonen.lattice=[8x8,16x16] --scored.kohonen.context=[0,3]
  - hubert run av-small --train train.tsv --valid valid.tsv --out runs/av --finetune.model.streams lips --data.min_seconds=0
  - hubert run av-small --train train.tsv --valid valid.tsv --out runs/av --finetune=null --data.min_seconds=0
  - hubert finetune runs/base --train labelled.tsv --valid dev.tsv --out runs/asr --trainer.max_steps=2000 --data.symbols=phones
  - hubert fit --config base --config mixing.yaml --model.encoder.frontend=filterbank --model.objective.head=linear --model.encoder.joined_frames=4 --model.objective.layers=[12,4] --model.encoder.frequency_warp=0.25 --model.encoder.mixing=convolution --model.optimizer=muon --model.recompute=true --seed_everything 1
  - hubert prepare recordings/ corpus/ --workers 2 --language en --no-transcripts --max-seconds 20 --max-reject-share 0.1 --no-video
  - hubert label corpus/valid codebook.safetensors labels/valid --device cuda:0,cuda:1 --precision auto --json

files:
  recipe.yaml: |
    size: base
    data: {pack_seconds: 175}
    rounds:
      round1:
        targets: {features: mfcc, clusters: 100}
        trainer: {max_steps: 250000}
      round2:
        targets: {features: round1, layer: best, clusters: 500}
    scored:
      final: {features: round2, layer: 9, clusters: 500}
    finetune: {preset: 10h, train: transcribed.tsv}
  kohonen.yaml: |
    size: base
    autoencoder: {trainer: {devices: 1}}
    rounds:
      round1:
        targets: {features: autoencoder, lattice: 10x10, context: 2}
  mixing.yaml: |
    data:
      overlap: {probability: 0.18, partial: true, snr_spread_db: 5}
      noise: {probability: 0.02, partial: true, corpus: corpus/noise, snr_db: 7.5, snr_spread_db: 12.5}
  my-site.yaml: |
    partition: gpu
    account: null
    time: "24:00:00"
    nodes: 4
    gpus: 8
    cpus: 8
    array: 16
    setup: []
    sbatch: []
    stages:
      cluster: {time: "2:00:00", memory: 32G}
      evaluate: {time: "0:30:00", cpus: 2}
      report: {time: "0:30:00", cpus: 2}

programs:
  corpora: |
    from hubert_lightning.corpus.corpus import Corpus

    for utterance in Corpus("corpus").read(range(10), video=True):
        print(utterance.audio.shape, utterance.video.shape)  # (samples,) and (frames, 96, 96)
  units: |
    import hubert_lightning

    encoder = hubert_lightning.load("runs/small")  # or .to("cuda")
    frames = encoder.features(waveforms, layer=3)  # a (frames, width) tensor for each 16 kHz 1-D tensor
    stacks = encoder.features(waveforms, layer=[1, 2])  # (layers, frames, width)
  lips: |
    encoder = hubert_lightning.load("runs/av")
    frames = encoder.features(waveforms, layer=3, videos=mouths)  # (frames, 96, 96) uint8 tensors; either list may be None

options: # of each command
  demo: [--out]
  run: [--train, --valid, --out, --phones, --teacher, --slurm, --dry-run]
  prepare: [--workers, --language, --transcripts, --max-seconds, --max-reject-share, --video]
  cluster: [--features, --layer, --clusters, --sample, --standardize, --iterations, --sampling, --seed, --device,
    --precision, --workers, --lattice, --radius, --context]
  label: [--device, --precision, --workers]
  evaluate: [--phones, --mapping-share]
  sweep: [--phones, --clusters, --minutes, --standardize, --seed, --device, --precision]
  finetune: [--train, --valid, --out, --preset, --slurm, --dry-run]
  transcribe: [--lm, --lexicon, --beam, --lm-weight, --word-score, --streams, --batch-seconds, --device, --precision]
  ngram: [--order]
  units: [--collapse, --device, --precision]
  features: [--out, --layer, --device, --precision]
  import: [--features, --layer, --heads, --norm-first, --standardize-audio, --dictionary, --codebook]
  export-labels: [--split]
  info: [--verify]
  doctor: [--slurm, --devices, --nodes]
  dashboard: [--entity, --project]

settings: # of `hubert fit`, by task
  pretrain:
    trainer.checkpoints: [every_steps, every_minutes, keep, milestone_steps]
    trainer.wandb: [mode, project, entity, group, name, upload_model, upload_audio]
    model.encoder: [frontend, frontend_width, joined_frames, resnet_width, resnet_blocks, video_shrink, subtract_still,
      streams, frontend_grad_scale, conv_norm, conv_bias, standardize_audio, standardize_eps, projection_norm, width,
      layers, mixing, heads, ffn_width, norm_first, position_kernel, position_groups, input_dropout, dropout,
      attention_dropout, ffn_dropout, layer_drop, frequency_warp]
    model.objective: [head, embedding_width, temperature, masked_weight, unmasked_weight, layers, penalty_weight]
    model: [init_from, optimizer, learning_rate, warmup_share, weight_decay, clip_norm, compile, recompute]
    data: [train_labels, valid_labels, test_labels, crop_seconds, min_seconds, mask_probability, mask_span, masking,
      video_mask_probability, video_mask_span, train, valid, test, batch_seconds, pack_seconds, both_probability,
      audio_probability, seed, workers]
    data.sampling: [by, temperature, weights]
    data.noise: [probability, corpus, sounds, snr_db, snr_spread_db, partial, in_evaluation]
    data.overlap: [probability, corpus, sounds, snr_db, snr_spread_db, partial, in_evaluation]
  ctc:
    model: [init_from, streams, frontend_grad_scale, channel_mask_probability, channel_mask_span, freeze_steps,
      optimizer, learning_rate, head_rate_scale, warmup_share, hold_share, weight_decay, clip_norm, compile, recompute]
    model.encoder: [frontend, frontend_width, joined_frames, resnet_width, resnet_blocks, video_shrink, subtract_still,
      streams, frontend_grad_scale, conv_norm, conv_bias, standardize_audio, standardize_eps, projection_norm, width,
      layers, mixing, heads, ffn_width, norm_first, position_kernel, position_groups, input_dropout, dropout,
      attention_dropout, ffn_dropout, layer_drop, frequency_warp]
    model.regularisation: [input_dropout, dropout, attention_dropout, ffn_dropout, layer_drop, frequency_warp]
    data: [symbols, mask_probability, mask_span, train, valid, test, batch_seconds, pack_seconds, both_probability,
      audio_probability, seed, workers]
    data.sampling: [by, temperature, weights]
    data.noise: [probability, corpus, sounds, snr_db, snr_spread_db, partial, in_evaluation]
    data.overlap: [probability, corpus, sounds, snr_db, snr_spread_db, partial, in_evaluation]
  autoencoder:
    model.encoder: [input_context, output_context, width, layers, bottleneck]
    model.pretraining: [epochs, gaussian_rate, bernoulli_rate, weight_decay]
    model.schedule: [hold_epochs, decay, decay_below, stop_below]
    model: [learning_rate, momentum, clip_norm]
    data: [batch_seconds, pack_seconds, pool_seconds, epoch_steps, train, valid, test, both_probability,
      audio_probability, seed, workers]
    data.sampling: [by, temperature, weights]
    data.noise: [probability, corpus, sounds, snr_db, snr_spread_db, partial, in_evaluation]
    data.overlap: [probability, corpus, sounds, snr_db, snr_spread_db, partial, in_evaluation]

site: [partition, account, time, nodes, gpus, gpu_type, cpus, memory, array, warning_seconds, setup, sbatch, python,
  sustained_tflops]

shipped: # in conf/
  recipes: [av-base, av-large, av-small, base-fast, base, continue, cross-modal-small, cross-modal, demo, ensemble,
    finetune, kohonen-small, kohonen, large, product, small-attention, small-hour, small, visual-small, visual, xlarge]
  models: [av-base, av-large, av-small, base, large, small-conv, small, visual-small, visual, xlarge]
  finetune: [100h, 10h, 10min, 1h, 960h, large-100h, large-10h, large-10min, large-1h, large-960h, lips-30h, lips-433h,
    lips-small, quick, small-ctc, small-minutes]
  sites: [example]
