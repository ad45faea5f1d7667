# The bundled denoise. docs/model-card.md says how the data is laid out.
name: denoise
model_type: RestorationModel
scale: 1
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: photos
    type: RestorationDataset
    sources:
      - {dataroot_gt: datasets/photos/Sun-Hays80, weight: 38, degradation: camera}
      - {dataroot_gt: datasets/photos/General100, weight: 24, degradation: camera}
      - {dataroot_gt: datasets/photos/DIV2K_val_256, weight: 14, degradation: camera}
      - {dataroot_gt: datasets/photos/BSD200, weight: 12, degradation: camera}
      - {dataroot_gt: datasets/photos/T91, weight: 4, degradation: camera}
      - dataroot_gt: datasets/SIDD_train_30/gt
        dataroot_lq: datasets/SIDD_train_30/noisy
        weight: 8
        zoom: [1]
        exposure: [0]
        shuffle_channels: false
    gt_size: [64, 64, 64, 64, 96] # CRWKV's decay is relative to the image's size
    zoom: [0.7, 1, 1, 1.5, 2, 3, 4] # a camera's full-size photos are softer than these
    exposure: [0.5, 0, 0, 0, -1, -2, -3, -4] # and noisy ones are darker
    skip_small: true
    by_area: true
    shuffle_channels: true
    use_hflip: true
    use_rot: true
    cache_mb: 4000
    batch_size_per_gpu: 4
    num_worker_per_gpu: 0
  val:
    name: held_out
    type: RestorationDataset
    dataroot_gt: datasets/photos/held_out
    degradation: {type: camera, clean: 0}

network_g:
  type: CRWKV
  dim: 16
  num_blocks: [1, 2, 2, 1]
  num_refinement_blocks: 0
  hidden_ratio: 2
  residual_scale: 0.1
  head_scale: 0.01

path:
  pretrain_network_g: ~

train:
  total_iter: 9000
  warmup_iter: 100
  optim_g: {type: Muon, lr: 3.0e-3, weight_decay: 0.05}
  scheduler: {type: HoldDecayLR, hold: 0.2, eta_min: 1.0e-5, shape: linear}
  pixel_opt: {type: PSNRLoss, eps: 1.0e-5} # weighs weak and strong noise alike
  grad_clip: 10.0
  ema_decay: 0.995

val:
  val_freq: 3000
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}

logger:
  print_freq: 500
  save_checkpoint_freq: 500
  use_tb_logger: false
