# FeTS 2022 at 20 sites, scored by MONAI's BraTS bundle, as in Shahid (arXiv 2606.20115).
defaults:
  - fets
  - _self_

region: whole_tumour # or core, or enhancing
networks:
  brats:
    bundle: brats_mri_segmentation # downloaded once from MONAI; or the folder of a copy
    version: 0.5.2
    modalities: [t1ce, t1, t2, flair] # the bundle's order: contrast first
