# A small CRWKV that learns to remove camera noise on a CPU in minutes, from any clean photos in datasets/train.
name: crwkv_small
model_type: RestorationModel
scale: 1
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: photos
    type: RestorationDataset
    dataroot_gt: datasets/train # `sources` mixes in real pairs: see docs/data.md
    # Longer runs can take on the whole range, `degradation: camera`, with zoom up to 4 and exposure down to -4.
    degradation: {type: camera, sigma: [5, 30], processed: 0.2}
    gt_size: [32, 48, 64] # CRWKV's decay is relative to the image's size, so it should see several
    skip_small: true
    zoom: [1, 1, 1, 2] # a camera's full-size photos are softer than most training sets
    exposure: [0.5, 0, 0, -1] # and noisy ones are darker
    shuffle_channels: true
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 4
    num_worker_per_gpu: 0
  # val: {name: held_out, type: RestorationDataset, dataroot_gt: datasets/val, degradation: {type: camera, clean: 0}}

network_g:
  type: CRWKV
  dim: 16
  num_blocks: [1, 1, 1, 2]
  num_refinement_blocks: 1
  hidden_ratio: 2
  residual_scale: 0.1
  head_scale: 0.3

path:
  pretrain_network_g: ~

train:
  total_iter: 4000
  warmup_iter: 30
  optim_g: {type: Muon, lr: 8.0e-3, momentum: 0.9}
  scheduler: {type: HoldDecayLR, hold: 0.3, eta_min: 1.0e-5, shape: linear}
  pixel_opt: {type: L1Loss}
  grad_clip: 1.0
  amp: auto # bfloat16 on a GPU; ~ for float32
  cuda_graph: true # on GPUs, replays each step's kernels

val:
  val_freq: 1000
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}

logger:
  print_freq: 200
  save_checkpoint_freq: 1000
  use_tb_logger: false
