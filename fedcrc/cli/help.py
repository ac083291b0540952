"""Help by example. It imports nothing, so that it shows at once."""

OVERVIEW = """\
fedcrc finds, for each hospital, the outline that misses at most alpha of a structure,
without patient data leaving the hospital.

Try it on synthetic data:
  fedcrc simulate

With your own, as ROOT/<site>/masks/<case>.* and ROOT/<site>/<model>/<case>.*:
  fedcrc check     data=folders data.root=ROOT
  fedcrc calibrate data=folders data.root=ROOT alpha=0.1 out=run1
  fedcrc apply     calibration=run1/calibration.json site=NAME input=NEW out=masks

Commands:
  simulate      hold cases out, and compare strategies on them
  sweep         simulate over lists and ranges of any setting
  check         list every problem in the files, and show what they hold
  calibrate     use every case, and write calibration.json
  apply         turn new predictions into masks
  plan          project what labelling more cases would do for a site
  evaluate      test a stored calibration on new labelled cases
  overlay       at a site, draw its worst cases
  report        redraw a result's report.html
  coordinator   create and run a federation of real hospitals
  site          join one as a hospital

Settings are KEY=VALUE. `fedcrc COMMAND --help` has examples, `--cfg` shows every setting,
`--config FILE.yaml` reads settings from a file, and `--config-dir DIR` adds your own groups.
For completion in bash: eval "$(fedcrc -sc install=bash)"
Research software, not a medical device."""

COMMANDS = {
    "simulate": """\
Split each site's patients, calibrate on one part and judge on the other.
Writes summary.csv, result.json and report.html.

  fedcrc simulate                                   six strategies, 20 synthetic sites
  fedcrc simulate engine=inline                     the same numbers without Ray
  fedcrc simulate strategy=shrinkage strategy.n0=9 alpha=0.2
  fedcrc simulate strategy=ltt_ensemble             blends of two synthetic models
  fedcrc simulate data.sites=50 data.shift=2        more sites, further apart
  fedcrc simulate data=folders data.root=ROOT data.model=unet
  fedcrc simulate data=folders data.root=ROOT partition=sites repeats=200    true risks, with errors
  fedcrc simulate data=losses data.table=losses.csv partition=dirichlet partition.sites=10
  fedcrc simulate -m seed=1,2,3                     the same as fedcrc sweep""",
    "sweep": """\
Simulate every combination of the values given, on one federation per population.
Writes the same files as simulate. Run it again to go on after a stop.

  fedcrc sweep strategy=shrinkage strategy.n0=9,15,19 alpha=0.1,0.2 seed=42,1337 out=DIR
  fedcrc sweep strategy=pooled,hierarchical data.shift=0,1,2 'seed=range(10)'
  fedcrc sweep experiment=paper_grid""",
    "check": """\
List every problem in the files, then what they hold and the outline that calibrate would give.
Exits with 1 if there is a problem.

  fedcrc check data=folders data.root=ROOT data.model=unet
  fedcrc check data=manifest data.manifest=cases.csv alpha=0.05
  fedcrc check data=folders data.root=ROOT 'data.exclude=[case_017,south/case_020]'
  fedcrc check data=dicom data.root=EXPORT          lists the structures' names, and how often""",
    "calibrate": """\
Calibrate on every case. Writes calibration.json, result.json and report.html.

  fedcrc calibrate data=folders data.root=ROOT data.model=unet out=DIR
  fedcrc calibrate data=folders data.root=ROOT strategy=local alpha=0.05 sets=threshold
  fedcrc calibrate data=folders data.root=ROOT 'data.models=[a,b]' strategy=ltt_ensemble
  fedcrc calibrate data=folders data.root=ROOT review=0.1     a person checks the doubtful tenth
  fedcrc calibrate data=folders data.root=ROOT loss=lesions
  fedcrc calibrate data=folders data.root=ROOT loss=patients loss.limit=0.3
  fedcrc calibrate data=folders data.root=ROOT 'structures=[liver,gtv]' structures.gtv.alpha=0.05
  fedcrc calibrate data=dicom data.root=EXPORT 'structures.gtv.labels=[GTV,GTV-1]'
  fedcrc calibrate engine=deployed                  across the enrolled hospitals
  fedcrc calibrate engine=deployed trial=true       the same, changing no hospital's calibration

Strategies: hierarchical (the default), local, pooled, mixture, equal_weight, threshold_average,
new_site, shrinkage, conservative, lagrangian, ltt_ensemble.""",
    "apply": """\
Write one mask per input, under the same name and with the same geometry.
Several structures get a subfolder each, and referred cases one called review. outlines.csv lists
all, the most doubtful first. Exits with 5 if the cases no longer look like the calibrated ones.

  fedcrc apply calibration=DIR/calibration.json site=north input=NEW out=MASKS
  fedcrc apply calibration=DIR input=EXPORT format=rtstruct out=SETS       DICOM in and out
  fedcrc apply calibration=DIR input=NEW images=EXPORT format=seg out=SETS
  fedcrc apply calibration=DIR/calibration.json new_site=true input=NEW out=MASKS
                                                    for a hospital that took no part""",
    "plan": """\
Project a site's chance of being certified, and its outlines' size, with more cases like its own.

  fedcrc plan data=folders data.root=ROOT
  fedcrc plan data=folders data.root=ROOT site=north 'more=[10,20,50]' review=0.1""",
    "evaluate": """\
Test a stored calibration on new labelled cases.
Each site's verdict is one of: holds, over alpha, not yet known. Exits with 3 if a site is over
alpha beyond doubt, with 4 if one measures 1.5 times alpha or more without proof, with 1 on an
error, and otherwise with 0.

  fedcrc evaluate calibration=DIR/calibration.json data=folders data.root=NEW data.model=unet
  fedcrc evaluate calibration=DIR/calibration.json engine=deployed""",
    "overlay": """\
At a site, draw the cases with the most missed. The pictures show patients' data.

  fedcrc overlay calibration=DIR/calibration.json site=north data=folders data.root=ROOT count=6""",
    "report": """\
Redraw report.html and the figures from a folder's result.json.

  fedcrc report DIR
  fedcrc report DIR --pdf                           the figures as PDF too
  fedcrc report DIR --latex                         the tables as LaTeX, in DIR/tables""",
    "coordinator": """\
Create and run a federation of real hospitals.

  fedcrc coordinator create address=fedcrc.example.org:8443    writes federation/invitation.json
  fedcrc coordinator enrol north.json south.json               the files that hospitals sent
  fedcrc coordinator start                                     runs until it is stopped
  fedcrc calibrate engine=deployed

  fedcrc coordinator status                                    who is enrolled, who is online
  fedcrc coordinator revoke north
  fedcrc coordinator renew                                     a new certificate; then restart

Each takes folder=DIR (default: federation). create and renew also take:
  address=HOST:PORT                           what hospitals dial
  listen=HOST:PORT                            what this machine binds, if that differs
  certificate=FILE key=FILE authority=FILE    an institution's own, as PEM""",
    "site": """\
Join a federation as a hospital. It needs no inbound port.

  fedcrc site init name=north data.root=DIR      check and score the cases, and make a key;
                                                 send site/enrolment.json to the coordinator
  fedcrc site join invitation=invitation.json    online until it is stopped

  fedcrc site preview                            what a calibration would send; nothing leaves
  fedcrc site status                             the live calibration, and any that is waiting
  fedcrc site report                             a page of its calibrations, and of what left
  fedcrc site accept                             make a weaker one live
  fedcrc site accept roster=FINGERPRINT          approve a change of the sites that take part
  fedcrc site join new.root=DIR                  offer new cases to `evaluate`
  fedcrc site join min_cases=10 'summaries=[risk,square]'
  fedcrc site join roster=FINGERPRINT            take part with exactly those sites
  fedcrc site join share_result=false            keep its level and figures to itself
  fedcrc site join share_curves=true             allow strategies that need its own curves
  fedcrc site withdraw                           after removing a patient's files: erase them here
  fedcrc site renew                              a new key, to be enrolled again

Each takes folder=DIR (default: site). init and join keep their settings for next time, and
--cfg shows them all. The folder gets calibration.json for `fedcrc apply`, and sent.jsonl with
every message that left.""",
}
ACTIONS = {  # of the commands that have commands of their own
    "coordinator": ("create", "enrol", "start", "status", "revoke", "renew"),
    "site": ("init", "join", "preview", "status", "report", "accept", "withdraw", "renew"),
}
