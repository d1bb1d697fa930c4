# Go on pre-training the model given as --teacher, on the units of one of its own layers.
# The rate and the length are ours: a tenth of a full round, gently.
size: base # gives the dropout rates and the batch; make it `large` for a large teacher
rounds:
  round1:
    targets: {features: teacher, layer: 9, clusters: 500}
    model: {init_from: teacher, learning_rate: 5.0e-5}
    trainer: {max_steps: 40000}
scored: # the same layer and clustering as the teacher's, so that the two rows compare
  final: {like: round1, features: round1}
