# For a Linux machine with an NVIDIA GPU, on CUDA 12 throughout. It needs no CUDA toolkit of the system's.
#
#   conda env create -f environment.yml && conda activate convlab && make lab
name: convlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.12,<3.15  # PyTorch 2.11 has no build for 3.15
  - cuda-version=12.9
  - cuda-nvcc  # pycuda compiles the lessons' CUDA C with it
  - pycuda>=2025.1.2
  - jupyterlab
  - ipywidgets
  - matplotlib
  - nbval
  - make
  - pip
  - pip:
      # PyPI's PyTorch is built for CUDA 13, and conda-forge's pycuda for CUDA 12. This build supports
      # compute capabilities 7.5 to 12.0; the newer cu126 builds have no Blackwell kernels.
      - --extra-index-url https://download.pytorch.org/whl/cu128
      - torch==2.11.0+cu128
      - nvidia-cudnn-cu12  # no version: PyTorch names the one that it needs
