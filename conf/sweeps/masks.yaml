# A wandb sweep over the learning rate and the length of masks. docs/ablations.md has the steps.
#   hubert run arm --size small --train audio/train --valid audio/valid --out runs/first
#   wandb sweep conf/sweeps/masks.yaml
#   wandb agent --forward-signals ENTITY/PROJECT/SWEEP
program: hubert
command:
  - ${env}
  - ${program}
  - run
  - arm
  - --size=small
  - --targets=runs/first/round1 # every trial reads that run's labels and corpora
  - --out=runs/masks # each trial gets a folder in here, named by its id
  - ${args}
method: bayes
run_cap: 20
metric:
  name: valid/masked_accuracy # final/pnmi judges the model's own units, if the first run had --phones
  goal: maximize
parameters: # any setting of the recipe, by its dotted name
  model.learning_rate: {distribution: log_uniform_values, min: 0.0002, max: 0.005}
  data.mask_span: {values: [3, 6, 10]}
