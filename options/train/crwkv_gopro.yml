# CRWKV for motion blur, on GoPro's pairs. Score it with gopro.
# With sharp photos alone, put `degradation: {type: blur, motion: [0, 25]}` in place of dataroot_lq.
# The network and the length are those of crwkv_paper. A start, for a GPU: no full run of it has been made.
name: crwkv_gopro
model_type: RestorationModel
scale: 1
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: GoPro
    type: RestorationDataset
    dataroot_gt: datasets/GoPro_train/gt.lmdb
    dataroot_lq: datasets/GoPro_train/lq.lmdb
    gt_size: 256
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 4
    num_worker_per_gpu: 4
  val:
    name: GoPro_held_out
    type: RestorationDataset
    dataroot_gt: datasets/GoPro/val/target
    dataroot_lq: datasets/GoPro/val/input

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
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}

logger:
  print_freq: 200
  save_checkpoint_freq: 8000
  use_tb_logger: true
