# One site's nnU-Net output, saved with --save_probabilities, and its labels.
kind: nnunet
root: ??? # nnU-Net's output folder
masks: ??? # the folder of true labels, such as labelsTs; null for a site that has none
site: site # the site's name

model: null # which model to use; may be left out where there is only one
models: null # several, for an ensemble: [a, b]
model_version: null # any text; cases of another version are then refused
values: probabilities # or logits, or labels for hard masks
labels: null # the tumour's numbers, names or colours, or all; null where masks hold one label
background: null # labels that are known not to be tumour, where fedcrc asks about them
channels: null # the tumour's channels, from 0, added up; with values=labels, the predicted labels
slices: false # true: an array's short third axis is slices, and not channels
region: null # whole_tumour, core or enhancing: sets labels and channels as in BraTS
reviewed: null # cases that fedcrc stopped at and you have found right, or all
skip_unpaired: false # true leaves out, and counts, the cases that lack a file
networks: {} # models to run on the images, by name, in place of saved predictions
own_models: false # true lets sites hold different models
