# fedcrc apply
calibration: ??? # a calibration.json
site: null # may be left out where the calibration holds one site
structure: null # one of several, or a list; null is all
new_site: false # true serves a hospital that took no part
saved_maps: false # true: the input is the saved maps of the network that was calibrated
input: ??? # a file or folder of predictions, or of images for a network; or a DICOM export
format: null # rtstruct or seg writes DICOM; null is the input's own format
images: null # the folder of the DICOM series that the predictions are of, unless the input holds them
out: null # a new folder under outputs/
data:
  values: null # logits or probabilities, if these files differ from the calibrated ones in that
  activation: null # sigmoid or softmax, for logits with several channels; null is as calibrated
  within: null # a folder of body or organ masks, if the calibration was made with such masks
  model_version: null # needed if the calibration declares one, and the input's folder does not
  background: null # labels of hard predictions that are known to be something else
  exclude: null # cases to leave out
  reviewed: null # cases that fedcrc stopped at and you have found right, or all
  prediction: null # in a DICOM export: a part of the path, label, description or maker of the model's files
  networks: {} # as when calibrating
