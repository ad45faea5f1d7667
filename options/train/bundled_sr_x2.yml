# Trains the bundled sr-x2 on, as it was trained. docs/model-card.md describes the data.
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
      - {dataroot_gt: datasets/photos/edges, weight: 52}
      - {dataroot_gt: datasets/photos/details, weight: 9}
      - {dataroot_gt: datasets/photos/whole, weight: 32}
      - {dataroot_gt: datasets/photos/patterns, weight: 7}
    degradation: bicubic
    gt_size: 96
    zoom: [1, 1, 1, 0.85, 0.7, 0.55]
    skip_small: true
    by_area: true
    use_hflip: true
    use_rot: true
    cache_mb: 4000
    batch_size_per_gpu: 6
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
  pretrain_network_g: sr-x2

train:
  total_iter: 4500
  warmup_iter: 100
  optim_g: {type: Muon, lr: 1.0e-3, weight_decay: 0.03}
  scheduler: {type: HoldDecayLR, hold: 0.2, eta_min: 1.0e-5, shape: linear}
  pixel_opt: {type: PSNRLoss, loss_weight: 0.01, toY: true, eps: 1.0e-4}
  fft_opt: {type: FFTLoss, loss_weight: 1.5, norm: ortho} # on RGB, so it alone holds the colours
  grad_clip: 1.0
  ema_decay: 0.998
  amp: auto
  cuda_graph: true

val:
  val_freq: 2500
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: scale, test_y_channel: true}
    psnr_rgb: {type: calculate_psnr, crop_border: scale}

logger:
  print_freq: 500
  save_checkpoint_freq: 500
  use_tb_logger: false
