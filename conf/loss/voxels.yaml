# alpha bounds the mean share of voxels missed. Results show the other two losses beside it.
name: voxels
cover: 0.5 # a lesion is missed if less than this share of it is in the outline
min_voxels: 5 # a smaller part of a mask is a speck, and no lesion, unless it is the largest
limit: 0.2 # a patient is over if more than this share is missed
