# Trains the bundled sharp-x4 on, against a new critic. docs/model-card.md describes the data.
name: sharp-x4
model_type: RestorationModel
scale: 4
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: photos
    type: RestorationDataset
    sources:
      - {dataroot_gt: datasets/photos/edges, weight: 10, zoom: 1}
      - {dataroot_gt: datasets/photos/details, weight: 14}
      - {dataroot_gt: datasets/photos/whole, weight: 73, zoom: 1}
      - {dataroot_gt: datasets/photos/patterns, weight: 3}
      # Screenshots: as they were taken, and as the web passes them on.
      - {dataroot_gt: datasets/photos/screens/x4, weight: 9, dataroot_lq: datasets/photos/screens/x1}
      - {dataroot_gt: datasets/photos/screens/x4, weight: 2, zoom: 1}
    degradation: &photo {type: photo, blur: 0.65, noise: 0.3, sharpen: 0.08, quality: [40, 98]}
    gt_size: 136
    zoom: [1, 1, 1, 0.8, 0.6]
    grey: 0.05
    margins: 0.08
    skip_small: true
    by_area: true
    use_hflip: true
    use_rot: false
    cache_mb: 3000
    batch_size_per_gpu: 4
    num_worker_per_gpu: 0
  val: {name: held_out, type: RestorationDataset, dataroot_gt: datasets/photos/held_out, degradation: *photo}

network_g:
  type: OmniRWKVSR
  upscale: 4
  embed_dim: 64
  depths: [4, 4, 4]
  hidden_ratio: 2
  bicubic_base: true
  head_scale: 0.1

network_d: {type: FeatureCritic}

path:
  pretrain_network_g: sharp-x4

train:
  total_iter: 1500
  warmup_iter: 50
  optim_g: {type: Muon, lr: 2.0e-4, weight_decay: 0.03}
  optim_d: {type: Adam, lr: 3.0e-4, betas: [0.5, 0.99]}
  scheduler: {type: HoldDecayLR, hold: 0.4, eta_min: 1.0e-5, shape: linear}
  pixel_opt: {type: L1Loss}
  perceptual_opt: {type: FeatureLoss, loss_weight: 0.15}
  gan_opt: {type: GANLoss, gan_type: vanilla, loss_weight: 0.12}
  losses: # against the two cheap ways to please a critic
    tone: {type: ToneLoss, period: 4}
    grid: {type: GridLoss, period: 4, loss_weight: 4}
  net_d_init_iters: 200 # the critic starts from nothing
  gan_warmup_iter: 100
  jitter: 8
  sharpen_gt: 0.3
  saturate: true # so that white and black can come out pure
  grad_clip: 1.0
  ema_decay: 0.998
  amp: auto
  cuda_graph: true

val:
  val_freq: 500
  save_best: false # PSNR does not judge it
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: scale, test_y_channel: true}

logger:
  print_freq: 500
  save_checkpoint_freq: 500
  use_tb_logger: false
