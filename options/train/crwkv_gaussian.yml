# CRWKV for Gaussian noise on colour photos. Score it with cbsd68, kodak24 and mcmaster.
# The network and the length are those of crwkv_paper. A start, for a GPU: no full run of it has been made.
name: crwkv_gaussian
model_type: RestorationModel
scale: 1
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: DF2K
    type: RestorationDataset
    dataroot_gt: datasets/DF2K/gt.lmdb
    color: rgb
    degradation: {type: gaussian, sigma: [0, 55], clip: false} # one number for a model of one level
    gt_size: 128
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 8
    num_worker_per_gpu: 4
  val:
    name: DF2K_held_out
    type: RestorationDataset
    dataroot_gt: datasets/DF2K/val
    color: rgb
    degradation: {type: gaussian, sigma: 25, clip: false}

network_g:
  type: CRWKV
  inp_channels: 3
  out_channels: 3
  dim: 48
  num_blocks: [3, 4, 4, 6]
  num_refinement_blocks: 4

path:
  pretrain_network_g: ~

train:
  total_iter: 288000
  warmup_iter: 1000
  optim_g: {type: AdamW, lr: 3.0e-4, betas: [0.9, 0.999], weight_decay: 0}
  scheduler: {type: HoldDecayLR, hold: 192000, eta_min: 1.0e-6, shape: cosine}
  pixel_opt: {type: L1Loss}
  grad_clip: 1.0
  ema_decay: 0.999
  amp: auto
  cuda_graph: true

val:
  val_freq: 8000
  tile: 1024
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}

logger:
  print_freq: 200
  save_checkpoint_freq: 8000
  use_tb_logger: true
