# An export of CT or MR series with their RTSTRUCT or SEG files, in any folders and under any names.
kind: dicom
root: ??? # the export's folder
site: site # the site's name
sites_by_folder: false # true: each folder of root is a site
truth: null # where a series has several candidates: a part of the right one's path, label, description or maker
prediction: null # the same for the model's; null takes those that are marked as automatic

model: null # a name for the model
model_version: null # any text; cases of another version are then refused
labels: null # the structure's names here: [GTV, GTV-1, GTVp]; null where files hold only one
prediction_labels: null # its names in the model's files, where they differ: [GTV_AI]
union: false # true joins all of a DICOM file's ROIs that match; false takes the names for aliases
background: null # names that are known to be something else, where fedcrc asks about them
patients: null # null goes by PatientID; cases: each is a separate patient; names: by folders such as patient3_scan2
exclude: null # cases to leave out, as CASE or SITE/CASE; the result counts them
reviewed: null # cases that fedcrc stopped at and you have found right, or all
skip_unpaired: false # true leaves out, and counts, the cases that lack a file or an even series
values: null # null goes by the files: probabilities for a fractional SEG, and else labels
channels: null # of a network's output: the structure's, from 0, added up
networks: {} # models to run on the images, by name, in place of saved predictions
own_models: false # true lets sites hold different models
