project:
  type: website
  output-dir: _docs
  resources: [reference/manifest.schema.json]

format:
  html:
    theme: default
    css: site.css
    filters: [{path: site.lua, at: post-quarto}]
    toc: true
    toc-location: right-body
    html-math-method: mathml
    code-overflow: wrap
    grid: {body-width: 1020px, margin-width: 200px}

website:
  title: entrenar
  search: true
  page-navigation: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - {section: Guides, contents: guides/*}
      - section: Chapters
        contents:
          - architecture.ipynb
          - {section: Basics, contents: 00_base/*}
          - {section: Kernels, contents: 01_kernels/*}
          - {section: Kernels for a GPU, contents: 01_kernels_cuda/*}
          - {section: Gradients, contents: 02_gradients/*}
          - {section: Layers, contents: 03_nn/*}
          - {section: Optimizers, contents: 04_optim/*}
          - {section: Quantization, contents: 05_quant/*}
          - {section: Model files, contents: 06_formats/*}
          - {section: LoRA, contents: 07_lora/*}
          - {section: Data, contents: 08_data/*}
          - {section: Models, contents: 09_models/*}
          - {section: Evaluation, contents: 10_evaluation/*}
          - {section: Export, contents: 11_export/*}
          - {section: Merging, contents: 12_merge/*}
          - {section: Distillation, contents: 13_distill/*}
          - {section: Monitoring, contents: 14_monitor/*}
          - {section: Efficiency, contents: 15_efficiency/*}
          - {section: Several processes, contents: 16_distributed/*}
          - {section: Training, contents: 17_training/*}
          - {section: Preferences and rewards, contents: 17_training_objectives/*}
          - {section: The manifest, contents: 18_manifest/*}
          - {section: A run, contents: 19_run/*}
          - {section: The command line, contents: 20_cli/*}
      - section: Reference
        contents:
          - reference/00_manifest.ipynb
          - reference/01_commands.ipynb
          - reference/12_python.ipynb
          - reference/02_data.ipynb
          - reference/14_rows.ipynb
          - reference/15_scores.ipynb
          - reference/16_preferences.ipynb
          - reference/17_encoders.ipynb
          - reference/03_files.ipynb
          - reference/04_models.ipynb
          - reference/13_limits.ipynb
          - reference/05_performance.ipynb
          - reference/06_quantization.ipynb
          - reference/07_merging.ipynb
          - reference/08_distillation.ipynb
          - reference/09_efficiency.ipynb
          - reference/10_gpu.ipynb
          - reference/11_distributed.ipynb
