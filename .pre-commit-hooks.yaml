- id: vmapguard
  name: vmapguard
  description: Finds code that torch.vmap cannot run, or runs as a slow loop
  entry: vmapguard lint --force-exclude
  language: python
  types_or: [python, jupyter, c++, cuda]
  # One process for all files: it reads the whole project, and would report a fault once for each batch.
  require_serial: true
  minimum_pre_commit_version: "2.9.2"
