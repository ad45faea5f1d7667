# The bundled denoise. docs/model-card.md says how the data is laid out.
name: denoise
model_type: RestorationModel
scale: 1
num_gpu: auto
manual_seed: 8

datasets:
  train:
    name: photos
    type: RestorationDataset
    sources:
      - {dataroot_gt: datasets/photos/Sun-Hays80, weight: 23}
      - {dataroot_gt: datasets/photos/General100, weight: 17}
      - {dataroot_gt: datasets/photos/DIV2K_val_256, weight: 12}
      - {dataroot_gt: datasets/photos/BSD200, weight: 7}
      - {dataroot_gt: datasets/photos/T91, weight: 2}
      - dataroot_gt: datasets/SIDD_train_30/gt
        dataroot_lq: datasets/SIDD_train_30/noisy
        weight: 7
        shuffle_channels: false
      # Sharp photos, in which fine texture is the easiest to mistake for noise. Were they all clean, the network
      # would learn to leave whatever is sharp alone.
      - &sharp
        dataroot_gt: datasets/photos/DIV2K_val_256
        weight: 9
        degradation: {type: camera, clean: 0.45, sigma: [3, 40]}
        zoom: [1, 1, 0.7, 0.5]
        exposure: [0.5, 0, 0, 0, -0.5]
        collage: 0.2
      - {<<: *sharp, dataroot_gt: datasets/photos/Sun-Hays80, weight: 12, zoom: [1, 0.7, 0.5, 0.4, 0.3]}
      - {<<: *sharp, dataroot_gt: datasets/photos/BSD200, weight: 5}
      - {<<: *sharp, dataroot_gt: datasets/photos/General100, weight: 3}
      - dataroot_gt: datasets/photos/Sun-Hays80 # coarse noise, stronger than the default's
        weight: 3
        degradation: {type: camera, clean: 0, white: 0, processed: 1, sigma: 24}
    degradation: {type: camera, clean: 0.04, uneven: 0.5}
    gt_size: [208, 256] # CRWKV's decay is relative to the image's size
    collage: 0.8 # with none, it leans on a patch's mean and does worse on whole images than on tiles
    zoom: [0.7, 1, 1, 1.5, 2, 3, 4] # a camera's full-size photos are softer than these
    exposure: [0.5, 0, 0, 0, -1, -2, -3, -4] # and noisy ones are darker
    skip_small: true
    by_area: true
    shuffle_channels: true
    use_hflip: true
    use_rot: true
    cache_mb: 4000
    batch_size_per_gpu: 2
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
  total_iter: 4800
  warmup_iter: 100
  optim_g: {type: Muon, lr: 1.5e-3, weight_decay: 0.05}
  scheduler: {type: HoldDecayLR, hold: 0.2, eta_min: 1.0e-5, shape: linear}
  pixel_opt: {type: PSNRLoss, eps: 1.0e-4} # weighs weak and strong noise alike, up to about 40 dB
  grad_clip: 10.0
  ema_decay: 0.995

val:
  val_freq: 1200
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}

logger:
  print_freq: 500
  save_checkpoint_freq: 500
  use_tb_logger: false
