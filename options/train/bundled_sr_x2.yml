# The bundled sr-x2. docs/model-card.md says how the data is laid out, and how x3 and x4 follow from this.
name: sr-x2
model_type: RestorationModel
scale: 2
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: photos
    type: RestorationDataset
    sources:
      - {dataroot_gt: datasets/photos/Sun-Hays80, weight: 36}
      - {dataroot_gt: datasets/photos/General100, weight: 22}
      - {dataroot_gt: datasets/photos/DIV2K_val_256, weight: 18}
      - {dataroot_gt: datasets/photos/BSD200, weight: 18, zoom: [1, 0.8, 0.7, 0.6]}
      - {dataroot_gt: datasets/photos/T91, weight: 6}
    degradation: bicubic
    gt_size: 80
    zoom: [1, 1, 0.9, 0.8, 0.7, 0.6, 0.5]
    skip_small: true
    by_area: true
    shuffle_channels: true
    use_hflip: true
    use_rot: true
    cache_mb: 4000
    batch_size_per_gpu: 4
    num_worker_per_gpu: 0
  val: {name: held_out, type: RestorationDataset, dataroot_gt: datasets/photos/held_out, degradation: bicubic}

network_g:
  type: OmniRWKVSR
  upscale: 2
  embed_dim: 48
  depths: [5]
  hidden_ratio: 2
  bicubic_base: true
  head_scale: 0.1

path:
  pretrain_network_g: ~
  strict_load_g: true

train:
  total_iter: 7000
  warmup_iter: 100
  optim_g: {type: Muon, lr: 4.0e-3, weight_decay: 0.05}
  scheduler: {type: HoldDecayLR, hold: 0.2, eta_min: 1.0e-5, shape: linear}
  pixel_opt: {type: L1Loss}
  fft_opt: {type: FFTLoss, loss_weight: 0.05}
  grad_clip: 1.0
  ema_decay: 0.995

val:
  val_freq: 3500
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: scale, test_y_channel: true}

logger:
  print_freq: 500
  save_checkpoint_freq: 500
  use_tb_logger: false
