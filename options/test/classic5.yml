# Classic5: 5 grey photos, as baseline JPEG. Papers print quality 10, 20, 30 and 40.
# With no weights it scores the input: crwkv-sr test -opt classic5 -m FILE --force_yml datasets:test:degradation:quality=40
name: classic5
model_type: RestorationModel
scale: 1
num_gpu: auto

datasets:
  test:
    name: Classic5
    type: RestorationDataset
    dataroot_gt: datasets/classic5
    color: grey
    degradation: {type: jpeg, quality: 10}

path:
  pretrain_network_g: ~

val:
  baseline: true
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}
    ssim: {type: calculate_ssim, crop_border: 0}
