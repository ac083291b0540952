# A CSV with the columns site, case, mask, prediction (or image) and, optionally, patient.
kind: manifest
manifest: ??? # the CSV; its paths are relative to it
site: site # the site's name, if there is no site column

model: null # which model to use; may be left out where there is only one
models: null # several, for an ensemble: [a, b]
values: probabilities # or logits, or labels for hard masks
labels: null # what counts as tumour: numbers, segment names or colours; null is all but 0
channels: null # the tumour's channels, from 0, added up; with values=labels, the predicted labels
region: null # whole_tumour, core or enhancing: sets labels and channels as in BraTS
skip_unpaired: false # true leaves out, and counts, the cases that lack a file
networks: {} # models to run on the images, by name, in place of saved predictions
own_models: false # true lets sites hold different models
