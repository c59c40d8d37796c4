format: jb-book
root: book/index
parts:
  - caption: Quick help
    chapters:
      - file: book/decoder
      - file: book/reference/cheat-sheet
        title: Cheat sheet
      - file: book/faq
      - file: book/every-fix
  - caption: The course
    chapters:
      - file: notebooks/00_start_here
        title: Start here (★ the core hour)
      - file: book/install
  - caption: "Part 1: cause and fix"
    chapters:
      - file: notebooks/01_two_forwards
        title: 1. Two forwards, one backward ★
      - file: notebooks/02_version_counters
        title: 2. Version counters ★
      - file: notebooks/03_what_ddp_does
      - file: notebooks/04_why_batchnorm
        title: 4. Why BatchNorm
      - file: notebooks/05_newer_pytorch
      - file: notebooks/06_choosing_a_fix
        title: 6. Choosing a fix ★
  - caption: "Part 2: five real reports"
    chapters:
      - file: notebooks/07_case_resnet
        title: 7. A ResNet
      - file: notebooks/08_case_gan
        title: 8. A GAN
      - file: notebooks/09_case_triplet3d
        title: 9. A 3D network
      - file: notebooks/10_case_early_exit
        title: 10. Early exits
      - file: notebooks/11_case_cyclegan
        title: 11. A CycleGAN
  - caption: "Part 3: your own code"
    chapters:
      - file: notebooks/12_look_alikes
      - file: notebooks/13_next_errors
      - file: notebooks/14_your_own_script
  - caption: "Part 4: going further"
    chapters:
      - file: notebooks/15_playground
      - file: notebooks/16_which_batch
      - file: notebooks/17_frameworks
        title: 17. Frameworks
      - file: notebooks/18_same_as_one_gpu
  - caption: Teaching it
    chapters:
      - file: book/workshop/guide
      - file: book/workshop/slides
      - file: book/workshop/paper
      - file: book/workshop/quiz
  - caption: Reference
    chapters:
      - file: book/reference/commands
      - file: book/reference/api
      - file: book/reference/running
      - file: book/reference/recording
        title: Recording and trace files
      - file: book/reference/causes
      - file: book/reference/compare
      - file: book/reference/one-device
      - file: book/reference/cases
      - file: book/reference/files
      - file: book/reference/pictures
      - file: book/reference/limits
      - file: book/reference/releases
      - file: book/reference/performance
      - file: book/reference/glossary
      - file: book/reference/sources
      - file: book/contributing
