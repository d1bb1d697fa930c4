# Mitra, Vergyri and Franco (2016): gammatone frames, a bottleneck autoencoder and a Kohonen net.
# Give --autoencoder.train=[a,b] and --autoencoder.valid=c to train it on other languages than --train.
autoencoder:
  model:
    encoder: {input_context: 5, width: 1024, layers: 2, bottleneck: 80, output_context: 1}
    learning_rate: 0.09
    schedule: {decay: 0.8}
  data: {batch_seconds: 5.12, pack_seconds: 5.12} # 512 frames
  trainer:
    devices: 1
    max_steps: 20_000_000 # only a limit: the validation error ends training
    log_every_n_steps: 500
    checkpoints: {milestone_steps: 5_000_000}
scored: # the sizes and contexts are ours
  kohonen: {features: autoencoder, lattice: [10x10, 20x20, 30x30], context: [0, 2, 5]}
