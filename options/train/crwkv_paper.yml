# CRWKV on SIDD-Medium, as in arXiv 2505.02705. For a GPU. datasets/README.md says how to pack the data.
name: crwkv_paper
model_type: RestorationModel
scale: 1
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: SIDD-Medium
    type: RestorationDataset
    dataroot_gt: datasets/SIDD_train/gt.lmdb
    dataroot_lq: datasets/SIDD_train/lq.lmdb
    gt_size: 128
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 4
    num_worker_per_gpu: 4
  val:
    name: SIDD
    type: RestorationDataset
    dataroot_gt: datasets/SIDD_val/gt.lmdb
    dataroot_lq: datasets/SIDD_val/lq.lmdb

network_g:
  type: CRWKV
  dim: 48
  num_blocks: [3, 4, 4, 6]
  num_refinement_blocks: 4
  num_fmix_blocks: [0, 0, 0, 6] # of each level's blocks, how many have FMix for CRM
  shift: cts # cts+, quad, bi, uni
  shift_in: both # crm, cmix, none
  gradient_checkpointing: false

path:
  pretrain_network_g: ~

train:
  total_iter: 288000
  # The authors' code differs from their paper: lr 2.0e-4, halved at 192000, 230400 and 259200, and `mixup: 1.2`.
  # Their own option files run as they are: see docs/basicsr.md.
  optim_g: {type: AdamW, lr: 3.0e-4, betas: [0.9, 0.999], weight_decay: 0}
  scheduler: {type: HoldDecayLR, hold: 192000, eta_min: 1.0e-6, shape: cosine}
  pixel_opt: {type: L1Loss} # MSELoss, PSNRLoss, or the authors' {type: CharbonnierLoss, eps: 1.0e-6}
  amp: auto # bfloat16 on a GPU; ~ for float32
  cuda_graph: true # on GPUs, replays each step's kernels

val:
  val_freq: 8000
  save_best: false # this set is the benchmark, so it must not pick the weights
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}

logger:
  print_freq: 200
  save_checkpoint_freq: 8000
  use_tb_logger: true
