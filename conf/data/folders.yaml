# ROOT/<site>/masks/<case>.* beside ROOT/<site>/<model>/<case>.* or ROOT/<site>/images/<case>.*
kind: folders
root: ??? # the folder of sites, or one site's own folder

model: null # which model to use; may be left out where there is only one
models: null # several, for an ensemble: [a, b]
model_version: null # any text; cases of another version are then refused
values: probabilities # or logits, or labels for hard masks
activation: null # sigmoid or softmax, for logits with several channels
labels: null # the structure's numbers, names or colours, or all; null where masks hold one label
prediction_labels: null # the structure's names or numbers in the predictions, where they differ from labels
background: null # labels that are known to be something else, where fedcrc asks about them
channels: null # the structure's channels, from 0, added up; with values=labels, the predicted labels
slices: false # true: an array's short third axis is slices, and not channels
region: null # whole_tumour, core, enhancing or a list of them: structures as in BraTS
within: null # a folder beside masks, of body or organ masks, which no outline leaves
within_labels: null # the labels that count in those; null is all
patients: null # names: group cases such as patient3_scan2 by their prefix; cases: each is a separate patient
exclude: null # cases to leave out, as CASE or SITE/CASE; the result counts them
reviewed: null # cases that fedcrc stopped at and you have found right, or all
skip_unpaired: false # true leaves out, and counts, the cases that lack a file
networks: {} # models to run on the images, by name, in place of saved predictions
own_models: false # true lets sites hold different models
